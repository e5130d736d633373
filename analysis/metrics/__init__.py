"""From the launch table to sums that merge across ranks, and the rates and steps that follow from them."""
