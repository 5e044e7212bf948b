"""The short way for the commonest requests, once botocore's client has found a bucket's address and region.

The client's whole call resolves the endpoint anew and runs dozens of hooks, which doubles a request's cost.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.handlers import decode_list_object_v2

from ckptio._storage.s3.session import S3Account

OPERATIONS = {
    "get_object": "GetObject",
    "put_object": "PutObject",
    "upload_part": "UploadPart",
    "list_objects_v2": "ListObjectsV2",
}
_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([\w-]+)/s3/aws4_request")


class Moved(Exception):
    """The bucket has been made anew in another region."""


def _quoted(params: Mapping[str, Any]) -> str:
    return quote(params.get("Key", ""), safe="/~")


class Route(NamedTuple):
    bucket_url: str
    region: str
    """Empty if requests are not signed."""
    user_agent: str

    @classmethod
    def of(cls, url: str, headers: Mapping[str, str], params: Mapping[str, Any]) -> "Route | None":
        """The route of a request that succeeded; None if it was signed in another way, as for S3 Express."""
        signed, address = _SIGNED_FOR.match(headers.get("Authorization", "")), url.partition("?")[0]
        if (signed or "Authorization" not in headers) and address.endswith(key := _quoted(params)):
            return cls(
                address.removesuffix(key).removesuffix("/"),
                signed[1] if signed else "",
                headers["User-Agent"],
            )
        return None

    def call(
        self, account: S3Account, method: str, params: dict[str, Any], send: Callable[[Any, str], Any]
    ) -> Any:
        """What the client's method would give, but nothing of a GET's headers."""
        model = account.client.meta.service_model.operation_model(name := OPERATIONS[method])
        parts, url = account.serializer.serialize_to_request(params, model), self.bucket_url
        is_listing = "Key" not in params
        query = parts["query_string"] | ({"list-type": 2, "encoding-type": "url"} if is_listing else {})
        url += "" if is_listing and urlsplit(url).path else f"/{_quoted(params)}"
        url += f"?{urlencode(query, quote_via=quote)}" if query else ""
        headers = {"User-Agent": self.user_agent, **parts["headers"]}
        headers |= {"Content-Length": str(params["Body"].size)} if "Body" in params else {}
        request = AWSRequest(parts["method"], url, headers, params.get("Body"))
        if self.region:
            request.context["client_config"] = account.client.meta.config
            S3SigV4Auth(account.credentials.get_frozen_credentials(), "s3", self.region).add_auth(request)
        reply = send(_Signed(request.method, url, dict(request.headers), params.get("Body")), name)
        if method == "get_object" and reply.status_code == 200:
            return {}
        response = {"status_code": reply.status_code, "headers": reply.headers, "body": reply.content}
        result = account.parser.parse(response, model.output_shape)
        if (
            reply.status_code // 100 == 3
            or result.get("Error", {}).get("Code") == "AuthorizationHeaderMalformed"
        ):
            raise Moved
        if reply.status_code >= 300:
            raise ClientError(result, name)
        if is_listing:
            decode_list_object_v2(result, {"encoding_type_auto_set": True})
        return result


class _Signed(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]
    body: Any
