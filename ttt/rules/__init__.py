"""The update rules, as pure tensor functions.

Shapes: n tokens, c chunks of C tokens, f the MLP's intermediate size, d the hidden size.
No function changes a tensor that it is given, so a snapshot may share the old one.
"""
