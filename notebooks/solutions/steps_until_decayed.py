steps_until_decayed = 1200 // (2 * 4)  # Each call advances the scheduler once per rank.
