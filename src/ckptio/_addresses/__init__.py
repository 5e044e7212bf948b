"""What a URL names, what may be shown of it, and which storage options are for it. No I/O."""
