"""Says what a run would cost before it is launched. It needs no accelerator, and contacts no host.

`plan` fits what comes before training and times the feed, `chips` describes TPUs, and `compiling` asks their compiler.
"""
