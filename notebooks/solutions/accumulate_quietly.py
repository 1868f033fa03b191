def accumulate_quietly(model, pieces):
    with model.no_sync():
        for piece in pieces[:-1]:
            (model(piece).square().mean() / len(pieces)).backward()
    (model(pieces[-1]).square().mean() / len(pieces)).backward()
