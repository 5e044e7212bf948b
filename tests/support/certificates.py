"""A private authority, and its certificate for a server on loopback."""

import ssl

import trustme


class Authority:
    """`folder` has the server's files under the names that MinIO looks for."""

    def __init__(self, folder):
        self.folder, self.bundle, self.ca = folder, str(folder / "ca.pem"), trustme.CA()
        self.ca.cert_pem.write_to_path(self.bundle)
        server = self.ca.issue_cert("127.0.0.1")
        server.cert_chain_pems[0].write_to_path(folder / "public.crt")
        server.private_key_pem.write_to_path(folder / "private.key")
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.configure_cert(self.context)
