"""From a call's `adapter_names` to its routing, and on to the compiled forward."""
