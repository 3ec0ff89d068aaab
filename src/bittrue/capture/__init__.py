"""From a module to a graph of plain records with stable names."""
