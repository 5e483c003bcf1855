"""`preheat cluster`: the unchanged app as Ray Serve replicas, behind an ingress that keeps conversations together."""
