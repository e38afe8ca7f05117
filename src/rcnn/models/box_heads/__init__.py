"""The parts that classify and regress regions."""
