"""Prepared models. Imports go one way: `hosts` -> `call` -> `kinds` -> `store`."""
