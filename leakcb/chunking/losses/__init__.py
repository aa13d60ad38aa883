"""How much each chunk's loss counts towards the whole batch's."""
