"""What the privacy officer hands to subjects, authorities and auditors."""
