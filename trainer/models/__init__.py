"""Model families and the layers that they share."""
