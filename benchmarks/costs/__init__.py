"""What a step costs in time, memory and communication: measured, counted or computed."""
