"""Optimizers over ZeRO shards, the learning-rate schedules and the fp16 loss scaler."""
