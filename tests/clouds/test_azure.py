"""What is Azure's alone: accounts in URLs, folder markers, tiers, blocks and its kinds of credentials."""

import json
import logging
import time
from base64 import urlsafe_b64encode
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote

import pytest
import trustme
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.storage.blob import generate_container_sas
from safetensors.numpy import load, save

import ckptio
from ckptio._core.errors import AccessDeniedError, ArgumentError
from ckptio._storage.store import Conflict, Expected
from ckptio._storage.urls import locate
from support.clouds import ACCOUNT, KEY, Azure, azurite
from support.values import assert_same, random_arrays

pytestmark = pytest.mark.heavy

ARRAYS = random_arrays(2, (512, 256))


def sas(azure, hours=1):
    expiry = datetime.now(UTC) + timedelta(hours=hours)
    return generate_container_sas(ACCOUNT, azure.name, KEY, permission="rwdlc", expiry=expiry)


@pytest.mark.parametrize(
    "form", ["abfss://{}@ckptio.dfs.core.windows.net/{}", "az://ckptio.blob.core.windows.net/{}/{}"]
)
def test_the_account_stays_in_urls(azure, form):
    plain = azure.put("m.safetensors", save(ARRAYS))
    source, dest = (form.format(azure.name, key) for key in ("m.safetensors", "out.safetensors"))
    options = {"source_options": azure.options, "dest_options": azure.options}
    text = ckptio.plan(source, dest, **options).to_json()
    report = ckptio.Plan.from_json(text, **options).run()
    assert (report.source, report.dest) == (source, dest) and KEY not in text
    assert_same(load(azure.get("out.safetensors")), ARRAYS)
    location = locate(source, azure.options)
    assert location.identities() == locate(plain, azure.options).identities()


CLOUDS = ["core.windows.net", "core.usgovcloudapi.net", "core.chinacloudapi.cn"]
OTHER = f"DefaultEndpointsProtocol=https;AccountName=other;AccountKey={KEY};EndpointSuffix=core.windows.net"


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"CONNECTION_STRING": OTHER},
        {"ACCOUNT_NAME": "other", "ACCOUNT_KEY": KEY},
        {"ACCOUNT_NAME": "other", "SAS_TOKEN": "sig=other"},
    ],
    ids=" ".join,
)
def test_the_url_names_the_account_and_its_cloud(cloud, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    account = locate(f"abfss://box@dummy.dfs.{cloud}/m", {"anon": True}).store.account()
    assert (account.endpoint, account.anonymous) == (f"https://dummy.blob.{cloud}", True)


@pytest.mark.parametrize(
    "options",
    [
        {"connection_string": OTHER},
        {"connection_string": OTHER.replace("other", "dummy").replace(*CLOUDS[:2])},
        {"account_name": "other", "anon": True},
        {"account_host": "other.blob.core.windows.net", "anon": True},
    ],
)
def test_options_for_another_account_are_refused(options):
    with pytest.raises(ArgumentError, match="names the account 'dummy"):
        locate("abfss://box@dummy.dfs.core.windows.net/m", options)


def test_a_chain_is_not_led_to_another_account(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", OTHER)
    with pytest.raises(ArgumentError, match="names the account 'chained"):
        locate("simplecache::abfs://box@chained.dfs.core.windows.net/m")


def test_a_host_outside_azure_gets_no_credential():
    with pytest.raises(ArgumentError, match="none of Azure's clouds"):
        locate("abfss://box@dummy.dfs.example/m", {"sas_token": "sig=dummy"})


def test_accounts_and_clouds_are_places_of_their_own():
    urls = [f"abfs://box@{name}.dfs.{cloud}/m" for name in ("raw", "served") for cloud in CLOUDS]
    places = [locate(url, {"anon": True}).identities() for url in urls]
    assert len(set().union(*places)) == len(urls)
    assert locate("az://box/m", {"account_name": "raw", "anon": True}).identities() == places[0]


def test_each_call_signs_with_its_own_key(monkeypatch):
    def signer(credential):
        account = locate("az://box/m", {"account_name": "dummy", "credential": credential}).store.account()
        return account.authorize("GET", f"{account.endpoint}/box/m", {})["Authorization"].partition(":")[0]

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", OTHER)
    for number in range(100):
        assert signer(AzureNamedKeyCredential(f"c{number}", KEY)) == f"SharedKey c{number}"
    credential = AzureNamedKeyCredential("first", KEY)
    assert signer(credential) == "SharedKey first"
    credential.update("renewed", KEY)
    assert signer(credential) == "SharedKey renewed"


def test_a_folder_marker_is_not_a_file(azure):
    azure.put("top/m.safetensors", b"", metadata={"Hdi_isfolder": "true"})
    azure.put("top/m.safetensors/model.safetensors", save(ARRAYS))
    top = locate(azure.url("top"), azure.options)
    assert (top.list().files, top.list().folders) == ({}, ["m.safetensors"])
    assert [name for name, _ in top.store.walk(top.path)] == ["m.safetensors/model.safetensors"]
    assert_same(ckptio.open(azure.url("top/m.safetensors"), storage_options=azure.options), ARRAYS)


def test_listings_are_paged(azure, monkeypatch):
    for key in ("a", "b/1", "b/2", "c", "d"):
        azure.put(key, b"x")
    root = locate(azure.url(), azure.reached_by(f"SharedAccessSignature={sas(azure)}"))
    account = root.store.account()
    query = f"{account.query()}&maxresults=2"
    monkeypatch.setattr(account, "query", lambda: query)
    assert [name for name, _ in root.store.walk(root.path)] == azure.names()
    assert len(azure.relay.log) == 3
    assert (list(root.list().files), root.list().folders) == (["a", "c", "d"], ["b"])


def test_an_archived_blob_is_named(azure):
    url = azure.put("m.safetensors", save(ARRAYS))
    azure.client.get_blob_client("m.safetensors").set_standard_blob_tier("Archive")
    with pytest.raises(ckptio.StorageError, match="it is archived"):
        ckptio.open(url, storage_options=azure.options)


def test_blocks_that_another_commit_dropped_are_named(azure, small_parts):
    location = locate(azure.url("out"), azure.options)
    sink = location.store.create(location.path, size=5500, memory=0, fsync=False)
    sink.write(b"1" * 5500)
    theirs = location.put(b"2" * 5500)
    with pytest.raises(Conflict):
        sink.commit(Expected(None))
    with pytest.raises(ckptio.StorageError, match="dropped the parts"):
        sink.commit(Expected(theirs))
    assert azure.get("out") == b"2" * 5500


def test_a_signature_serves_and_is_never_shown(azure, caplog):
    caplog.set_level(logging.INFO, "ckptio")
    url, good, old = azure.put("m.safetensors", save(ARRAYS)), sas(azure), sas(azure, hours=-1)
    options, faults = azure.reached_by(f"SharedAccessSignature={good}"), [None, (500, {}, b"")]
    azure.relay.intercept = lambda call, forward: faults.pop() if faults else forward()
    plan = ckptio.plan(url, azure.url("out"), source_options=options, dest_options=options)
    shown = plan.to_json() + repr(plan) + repr(plan.run())
    assert_same(load(azure.get("out/model.safetensors")), ARRAYS)
    with pytest.raises(AccessDeniedError, match="have expired") as caught:
        ckptio.open(url, storage_options=azure.reached_by(f"SharedAccessSignature={old}"))
    shown += str(caught.value) + caplog.text
    signatures = [parse_qs(each)["sig"][0] for each in (good, old)]
    assert caplog.text and not [each for each in signatures if each in shown or quote(each) in shown]


def test_strangers_are_denied_until_the_container_is_public(azure, monkeypatch):
    url = azure.put("m.safetensors", save(ARRAYS))
    with pytest.raises(AccessDeniedError):
        ckptio.open(url, storage_options=azure.reached_by(f"AccountName={ACCOUNT};AccountKey=d3Jvbmc="))
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure.reached_by("")["connection_string"])
    with pytest.raises(AccessDeniedError, match="No credentials were sent"):
        ckptio.open(url, storage_options={"anon": True})
    azure.client.set_container_access_policy({}, public_access="blob")
    assert_same(ckptio.open(url, storage_options={"anon": True}), ARRAYS)


class Tokens:
    """Unsigned tokens, of which Azurite checks the issuer, the audience and the times."""

    def __init__(self, seconds=3600):
        self.seconds, self.given = seconds, 0

    def get_token(self, scope):
        self.given, now = self.given + 1, int(time.time())
        claims = {"aud": scope.removesuffix("/.default"), "iss": "https://sts.windows.net/dummy/"}
        claims |= {"iat": now - 600, "nbf": now - 600, "exp": now + self.seconds}
        parts = (urlsafe_b64encode(json.dumps(each).encode()).decode() for each in ({"alg": "none"}, claims))
        return AccessToken(".".join(part.rstrip("=") for part in parts) + ".dummy", claims["exp"])


class AsyncTokens(Tokens):
    async def get_token(self, scope):
        return super().get_token(scope)


@pytest.fixture(scope="module")
def _tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := folder / "own.pem")
    with azurite(folder, "--cert", own, "--key", own, "--oauth", "basic") as server:
        yield server, str(folder / "ca.pem")


@pytest.fixture
def secure(_tls, monkeypatch):
    server, bundle = _tls
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
    azure = Azure(server)
    azure.account = {"account_name": ACCOUNT, "account_host": f"{server.endpoint[8:]}/{ACCOUNT}"}
    return azure


CREDENTIALS = {
    "key": lambda azure: {"account_key": KEY},
    "named key": lambda azure: {"credential": AzureNamedKeyCredential(ACCOUNT, KEY)},
    "sas": lambda azure: {"sas_token": sas(azure)},
    "sas object": lambda azure: {"credential": AzureSasCredential(sas(azure))},
    "token": lambda azure: {"credential": Tokens()},
    "async token": lambda azure: {"credential": AsyncTokens()},
}


@pytest.mark.parametrize("kind", CREDENTIALS)
def test_each_kind_of_credential_converts_over_tls(secure, kind):
    url, options = secure.put("m.safetensors", save(ARRAYS)), secure.account | CREDENTIALS[kind](secure)
    ckptio.convert(url, secure.url("out"), source_options=options, dest_options=options)
    assert_same(load(secure.get("out/model.safetensors")), ARRAYS)
    assert getattr(options.get("credential"), "given", 1) == 1


def test_tokens_are_renewed_and_their_expiry_is_named(secure):
    url, tokens = secure.put("m.safetensors", save(ARRAYS)), AsyncTokens(seconds=60)
    checkpoint = ckptio.open(url, storage_options=secure.account | {"credential": tokens})
    tokens.seconds = -60
    with pytest.raises(AccessDeniedError, match="have expired"):
        assert_same(checkpoint, ARRAYS)
    tokens.seconds = 3600
    assert_same(checkpoint, ARRAYS)
