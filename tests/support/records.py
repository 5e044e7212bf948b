"""Making an output's records look like those of another release."""

import json


def as_first_release_wrote(folder):
    """Records of version 1, with fingerprints that nothing gives today."""

    def aged(record):
        record |= {"version": 1} | ({"fingerprint": "old"} if "fingerprint" in record else {})
        record |= {"files": dict.fromkeys(record["files"], "old")} if "files" in record else {}
        return {key: value for key, value in record.items() if key not in ("revisions", "sources")}

    for path in folder.rglob(".ckptio/*.json"):
        record = aged(json.loads(path.read_text()))
        record["receipts"] = {file: aged(each) for file, each in record.get("receipts", {}).items()}
        path.write_text(json.dumps(record))
