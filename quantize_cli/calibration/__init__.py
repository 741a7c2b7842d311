"""Running a model on text: calibrated solvers, sensitivities and KL. The only user of torch."""
