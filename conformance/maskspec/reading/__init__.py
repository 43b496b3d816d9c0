"""Reading a recorded pass: its loss terms, its inputs, and how they line up.

`terms` finds where predictions meet targets, and `scoring` what each target weighs. `placing` lays
the targets out in rows and steps. `copies` and `giveaways` find them again among the `inputs`,
which have `padding` and `documents`. `loss_terms` puts it all together for the laws.
"""
