"""What an attacker may change. Attacks and adversarial training know threats, never modalities."""
