"""The built-in actions. Each module has a class named `Action`, and a line in `policy.schema.BUILT_INS`."""
