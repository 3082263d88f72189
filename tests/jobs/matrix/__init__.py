"""Short runs under every callback, sampler and option that the libraries ship, to be killed in every step."""
