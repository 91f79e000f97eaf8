# Usage: Rscript peers.R MODEL TABLE.csv. Prints the seconds of one fit, then the estimate of x1.
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[2], colClasses = "numeric")
model <- arguments[1]
suppressMessages(library(c(cox = "survival", mixed = "lme4", survey = "survey")[[model]], character.only = TRUE))
terms <- "x1 + x2 + x3 + x4 + x5"
if (model == "survey") design <- svydesign(~unit, strata = ~stratum, weights = ~w, data = table, check.strata = FALSE)
seconds <- system.time(estimates <- switch(model,
  cox = coef(coxph(as.formula(paste("Surv(time, dead) ~", terms)), table)),
  mixed = fixef(lmer(as.formula(paste("y ~", terms, "+ (1 + x1 | g)")), table)),
  survey = coef(svyglm(as.formula(paste("y ~", terms)), design))
))[["elapsed"]]
cat(seconds, format(estimates[["x1"]], digits = 12), "\n")
