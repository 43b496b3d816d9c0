"""Reading a recorded pass: its loss terms, its inputs, and how they line up.

Each stage adds to the one before:

    Pass      the values on the tape behind one backward pass, or one batch of an evaluation
    Meeting   an operation in which a prediction meets a target (`terms`, `scores`)
    Scoring   its targets, and what each weighs (`scoring`)
    Draft     the scorings of one line, with the inputs behind them (`drafts`, `inputs`)
    Placed    its targets in rows and steps (`placing`)
    Aligned   an input in those rows, and where it holds the targets (`copies`, `giveaways`)
    LossTerm  all that, with `padding` and `documents`, as the laws take it (`loss_terms`)
"""
