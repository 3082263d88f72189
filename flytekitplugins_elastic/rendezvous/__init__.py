"""The membership protocol, its torch handler and its stores."""
