import torch


def assistant_labels(input_ids, assistant_id, end_id):
    labels = []
    in_answer = False
    for token in input_ids.tolist():
        # The flag changes afterwards, so the end token gets a label and the role token does not.
        labels.append(token if in_answer else -100)
        if token == assistant_id:
            in_answer = True
        elif token == end_id:
            in_answer = False
    return torch.tensor(labels)
