"""The `ckptio` logger. What is logged must hold no secret: pass a stranger's text through `redact`."""

import logging

log = logging.getLogger("ckptio")
