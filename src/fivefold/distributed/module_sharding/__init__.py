"""ZeRO for an arbitrary `nn.Module`: parameters become views of buckets, and autograd hooks accumulate gradients."""
