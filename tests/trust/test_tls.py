"""One trust store and one proxy setting, for listing, reading and writing."""

import select
import shutil
import socket
import ssl
import subprocess

import certifi
import pycurl
import pytest
import torch
from safetensors.numpy import save, save_file

import ckptio
from ckptio._storage.urls import locate
from ckptio._storage.web import settings
from support.certificates import Authority
from support.faults import misbehaving
from support.servers import S3
from support.values import assert_same, load_shards, random_arrays
from support.web import FileHandler, serving

ARRAYS = random_arrays(3, (256, 128))
VARIABLES = ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"]


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [*VARIABLES, *(f"{kind}_proxy" for kind in ("http", "https", "all", "no"))]:
        monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.delenv(name.lower(), raising=False)


@pytest.fixture
def secure(tmp_path, tls):
    (tmp_path / "bucket").mkdir()
    save_file(ARRAYS, tmp_path / "bucket/m.safetensors")
    with misbehaving(tmp_path, tls=tls) as server:
        server.model = server.url("bucket/m.safetensors")
        yield server


def test_an_unknown_authority_is_refused_with_the_remedy(secure):
    for url, options in ((secure.model, {}), ("s3://bucket/folder", S3(secure.url()).options)):
        with pytest.raises(ckptio.StorageError, match=r"TLS failed.*SSL_CERT_FILE"):
            ckptio.open(url, storage_options=options)
    assert not secure.log
    assert_same(ckptio.open(secure.model, storage_options={"verify": False}), ARRAYS)


def test_a_certificate_for_another_name_is_refused(secure, tls):
    with pytest.raises(ckptio.StorageError, match="TLS failed"):
        ckptio.open(secure.model.replace("127.0.0.1", "localhost"), storage_options={"verify": tls.bundle})


def test_a_stall_is_broken(secure, tls):
    limits, s3 = ckptio.Limits(stall_seconds=1), S3(secure.url(), ca_bundle=tls.bundle).options
    for url, options in ((secure.model, {"verify": tls.bundle}), ("s3://bucket/m.safetensors", s3)):
        secure.fail("stall", 1)
        assert_same(ckptio.open(url, storage_options=options, limits=limits), ARRAYS)


@pytest.mark.parametrize("variable", VARIABLES)
def test_each_variable_serves_listing_reading_and_writing(secure_s3, tls, tmp_path, monkeypatch, variable):
    bucket, trusted = secure_s3.new_bucket(), tls.bundle
    bucket.put("src/model.safetensors", save(ARRAYS))
    if variable == "SSL_CERT_DIR":
        if not shutil.which("openssl"):
            pytest.skip("needs openssl to index a folder of certificates")
        shutil.copy(tls.bundle, trusted := tmp_path)
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
    monkeypatch.setenv(variable, str(trusted))
    options = S3(secure_s3.endpoint).options
    ckptio.convert(bucket.url("src"), bucket.url("out"), source_options=options, dest_options=options)
    assert_same(load_shards(bucket.download("out", tmp_path)), ARRAYS)


def test_bundled_roots_serve_where_the_system_has_none(secure, tls, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "none"))
    monkeypatch.setattr(certifi, "where", lambda: tls.bundle)
    assert_same(ckptio.open(secure.model), ARRAYS)


def test_a_missing_bundle_is_named(secure):
    with pytest.raises(ckptio.StorageError, match=r"certificates in /no/such\.pem"):
        ckptio.open(secure.model, storage_options={"verify": "/no/such.pem"})


def test_a_client_certificate_is_shown(tmp_path):
    tls = Authority(tmp_path)
    tls.context.verify_mode = ssl.CERT_REQUIRED
    tls.ca.configure_trust(tls.context)
    tls.ca.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    (tmp_path / "bucket").mkdir()
    save_file(ARRAYS, tmp_path / "bucket/m.safetensors")
    with serving(tmp_path, tls=tls) as server:
        options = S3(server.url(), ca_bundle=tls.bundle).options
        options["config_kwargs"] = {"client_cert": str(tmp_path / "client.pem")}
        assert_same(ckptio.open("s3://bucket/m.safetensors", storage_options=options), ARRAYS)


def test_a_bin_repo_converts_between_buckets_in_another_region(secure_s3, tmp_path):
    tensors = {name: torch.from_numpy(array) for name, array in random_arrays(3, (2500, 1024)).items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    source, dest = secure_s3.new_bucket(), secure_s3.new_bucket()
    source.upload(tmp_path / "pytorch_model.bin", "repo/pytorch_model.bin")
    source.put("repo/config.json", b"{}")
    options = {"source_options": secure_s3.options, "dest_options": secure_s3.options}
    ckptio.convert(source.url("repo"), dest.url("copied"), **options)
    # A new worker's first request for a shard may be an upload, which the store refuses in mid-body.
    jobs = [(source.url("repo"), dest.url(name)) for name in "ab"]
    reports = ckptio.convert_many(jobs, workers=2, server_copy=False, max_shard_size="25MB", **options)
    assert [report.error for report in reports] == [None, None]
    for name in ("copied", "a", "b"):
        assert_same(load_shards(dest.download(name, tmp_path / name)), tensors)
        assert dest.get(f"{name}/config.json") == b"{}"


def test_an_upload_that_is_refused_in_mid_body_finds_the_region(secure_s3, caplog):
    bucket, data = secure_s3.new_bucket(), bytes(7 << 20)
    with caplog.at_level("INFO", "ckptio"):
        for key in "ab":
            locate(bucket.url(key), secure_s3.options).put(data)
    assert bucket.get("a") == bucket.get("b") == data
    assert caplog.text.count("is in the region eu-west-1") == 1


class Proxy(FileHandler):
    """It serves plain requests from the same files, and tunnels to our own port."""

    def do_CONNECT(self):
        self.server.log.append(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as onward:
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {self.connection: onward, onward: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        self.close_connection = True


@pytest.mark.parametrize(
    ("variables", "config", "web_is_proxied", "s3_is_proxied"),
    [
        (["http_proxy"], None, True, True),
        (["HTTP_PROXY"], None, True, True),
        (["HTTPS_PROXY"], None, False, False),
        (["ALL_PROXY"], None, True, False),
        (["HTTP_PROXY", "NO_PROXY"], None, False, False),
        (["HTTP_PROXY"], [], True, False),
        (["NO_PROXY"], ["http"], False, True),
    ],
)
def test_proxies_mean_what_they_do_to_the_usual_clients(
    web, tmp_path, monkeypatch, variables, config, web_is_proxied, s3_is_proxied
):
    (tmp_path / "bucket").mkdir()
    save_file(ARRAYS, tmp_path / "bucket/m.safetensors")
    with serving(tmp_path, Proxy) as proxy:
        for name in variables:
            monkeypatch.setenv(name, "127.0.0.1" if name == "NO_PROXY" else proxy.url())
        s3 = S3(web.url()).options
        s3["config_kwargs"] = {"proxies": None if config is None else dict.fromkeys(config, proxy.url())}
        for url, options, proxied in ((web.url(), {}, web_is_proxied), ("s3://", s3, s3_is_proxied)):
            proxy.log.clear()
            assert_same(ckptio.open(f"{url}bucket/m.safetensors", storage_options=options), ARRAYS)
            assert bool(proxy.log) == proxied


def test_tls_is_tunnelled_through_a_proxy(secure, tls, monkeypatch):
    with serving(None, Proxy) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url().removeprefix("http://"))
        assert_same(ckptio.open(secure.model, storage_options={"verify": tls.bundle}), ARRAYS)
        assert set(proxy.log) == {f"127.0.0.1:{secure.server_port}"}


def test_https_needs_no_folder_of_certificates(secure, tls, monkeypatch, request):
    class Schannel(pycurl.Curl):
        """libcurl on Windows refuses these options, whatever their value."""

        def setopt(self, option, *value, **keywords):
            if option in (pycurl.CAPATH, pycurl.PROXY_CAPATH):
                raise pycurl.error(pycurl.E_NOT_BUILT_IN, "")
            super().setopt(option, *value, **keywords)

    monkeypatch.setattr(pycurl, "Curl", Schannel)
    monkeypatch.setenv("SSL_CERT_FILE", tls.bundle)
    settings._takes_folders.cache_clear()
    request.addfinalizer(settings._takes_folders.cache_clear)
    for options in ({}, {"verify": tls.bundle}, {"verify": False}):
        assert_same(ckptio.open(secure.model, storage_options=options), ARRAYS)
    with pytest.raises(ckptio.StorageError, match="must be one file"):
        ckptio.open(secure.model, storage_options={"verify": tls.folder})
