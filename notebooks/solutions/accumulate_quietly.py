def accumulate_quietly(model, pieces):
    def forward_and_backward(micro_batch):
        # backward() adds to .grad, so divide by the number of micro-batches to get their mean.
        loss = model(micro_batch).square().mean() / len(pieces)
        loss.backward()

    with model.no_sync():
        for micro_batch in pieces[:-1]:
            forward_and_backward(micro_batch)
    forward_and_backward(pieces[-1])  # Only this one all-reduces the accumulated gradients.
