"""Why an allocation failed, and what would make it fit.

`explanation.py` is the entry point. `failure_state.py` gathers the facts, `causes/` names the cause, and `repairs/`
chooses the advice by what `budget.py` predicts. Only `replay/` runs code of the user's.

`first_step.py` and `checkpoint_size.py` use the same facts before any error.
"""
