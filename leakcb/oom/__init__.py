"""Why an allocation failed, and what would make it fit. It runs no code of the user's.

`explanation.py` is the entry point. `failure_state.py` gathers the facts, `causes/` chooses the cause from them, and
`repairs/` chooses the advice. `first_step.py` and `checkpoint_size.py` use the same facts before any error.
"""
