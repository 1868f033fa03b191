import re


def bare_weights(checkpoint):
    weights = checkpoint.get("state_dict", checkpoint)
    wrappers = re.compile(r"^(module\.|_orig_mod\.)+")
    return {wrappers.sub("", name): tensor for name, tensor in weights.items()}
