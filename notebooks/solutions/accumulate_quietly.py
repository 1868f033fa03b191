def accumulate_quietly(model, micro_batches):
    def forward_and_backward(micro_batch):
        # backward() adds to .grad, so divide by the number of micro-batches to get their mean.
        loss = model(micro_batch).square().mean() / len(micro_batches)
        loss.backward()

    with model.no_sync():
        for micro_batch in micro_batches[:-1]:
            forward_and_backward(micro_batch)
    forward_and_backward(micro_batches[-1])  # Only this one all-reduces the accumulated gradients.
