"""A module for each library whose private names we use."""
