"""Batches of environments behind one send/receive protocol. Every command creates them through `EnvFactory`."""
