import re


def bare_weights(checkpoint):
    state_dict = checkpoint.get("state_dict", checkpoint)
    prefixes = re.compile(r"^(module\.|_orig_mod\.)+")
    return {prefixes.sub("", key): tensor for key, tensor in state_dict.items()}
