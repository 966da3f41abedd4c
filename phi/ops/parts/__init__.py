"""Math and checks that several ops share."""
