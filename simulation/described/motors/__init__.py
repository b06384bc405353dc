"""How the contract's actuators map to those of a MuJoCo model.

Start with `fitting`, which changes a model only where it is not what the contract asks for.
`drives` then turns targets into MuJoCo's controls, and `reading` says what one actuator does.
"""
