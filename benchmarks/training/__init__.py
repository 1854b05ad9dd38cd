"""How many steps each optimizer needs to reach the final loss of a tuned AdamW."""
