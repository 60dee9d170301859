"""Whole models. The only user of Dynamo and Inductor."""
