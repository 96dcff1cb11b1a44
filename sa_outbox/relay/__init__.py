"""Claims committed messages, hands them to consumers and settles the outcomes.

A `Relay` has a `Lane` for each consumer, and `Upkeep` for what is common to them. In a lane, the
`Claimer` leases what its `Schedule` picks and its `Gate` lets through; messages wait in the
`Holdings`; workers take them from the `Courier`, which turns what happened into outcomes.
"""
