"""Methods that remove a backdoor."""
