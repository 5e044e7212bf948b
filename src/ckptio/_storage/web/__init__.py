"""The one HTTP transport, the checked read over it, and plain sites and the Hub."""
