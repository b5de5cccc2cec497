"""What comes before a launch: what a run would cost, and whether a machine works.

`plan` needs no accelerator and contacts no host. `counting` reads a step's trace, `chips` describes TPUs, and
`compiling` asks their compiler. `selftest` tries the devices that are there.
"""
