"""How a result is shown and saved: blocks, the page and the terminal. It knows nothing of audits."""
