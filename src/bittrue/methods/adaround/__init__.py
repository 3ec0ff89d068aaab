"""AdaRound, learned block by block as in BRECQ, with the dropped rounding of QDrop."""
