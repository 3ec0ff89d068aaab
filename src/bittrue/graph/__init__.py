"""The float graph: plain data that names the parameters, and holds none of them."""
