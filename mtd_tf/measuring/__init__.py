"""What every part of an audit measures with: the scoreboard, the plans of attack, and the result."""
