# Writes completed.csv and expected.json, which test_pooling_r.py reads. Run it in this folder.
suppressMessages({library(mice); library(sandwich); library(jsonlite)})
set.seed(1)
n <- 90
x <- round(rnorm(n), 2)
z <- round(x / 2 + rnorm(n), 2)
g <- factor(sample(c("a", "b", "c"), n, TRUE))
score <- x / 2 + (g == "b") - 0.3
table <- data.frame(
  x, z, g, y = round(score + rnorm(n) * (1 + abs(z) / 2), 2), count = rpois(n, exp(score / 2)),
  event = factor(ifelse(score + rlogis(n) > 0, "yes", "no")),
  grade = cut(score + rlogis(n), c(-Inf, -0.7, 0.7, Inf), c("low", "mid", "top"), ordered_result = TRUE)
)
for (name in c("x", "g", "y", "event", "grade")) table[sample(n, 15), name] <- NA
imputed <- mice(table, m = 5, printFlag = FALSE)
write.csv(complete(imputed, "long")[c(".imp", names(table))], "completed.csv", row.names = FALSE, quote = FALSE)

tight <- glm.control(epsilon = 1e-14)
fit <- function(formula, family) as.mira(lapply(complete(imputed, "all"), function(table) {
  f <- as.formula(formula)
  switch(family,
    gaussian = do.call(lm, list(f, table)),
    ordinal = do.call(MASS::polr, list(f, table, Hess = TRUE, control = list(reltol = 1e-15))),
    multinomial = do.call(nnet::multinom, list(f, table, trace = FALSE, reltol = 1e-15, model = TRUE)),
    do.call(glm, list(f, family, table, control = tight)))
}))

pooled <- function(formula, family) {
  result <- pool(fit(formula, family))
  rows <- summary(result, conf.int = TRUE)
  list(formula = formula, family = family, estimate = rows$estimate, std_error = rows$std.error, df = rows$df,
       p_value = rows$p.value, ci_low = rows$conf.low, riv = result$pooled$riv, fmi = result$pooled$fmi)
}

robust <- function(formula, family) {
  fits <- fit(formula, family)$analyses
  variances <- sapply(fits, function(each) diag(sandwich(each, adjust = TRUE)))
  estimates <- sapply(fits, function(each) c(coef(each), each$zeta))
  total <- sapply(seq_len(nrow(estimates)), function(at) pool.scalar(estimates[at, ], variances[at, ])$t)
  list(formula = formula, family = family, std_error = sqrt(total))
}

compared <- function(formula, null, family, method) {
  result <- get(method)(fit(formula, family), fit(null, family))$result
  list(formula = formula, null = null, family = family, method = method, result = as.vector(result))
}

formulas <- c(gaussian = "y ~ x * g", binomial = "event ~ x + g", poisson = "count ~ x + g",
              ordinal = "grade ~ x + g", multinomial = "grade ~ x + g")
nulls <- c("y ~ x", "event ~ x", "count ~ 1")
first <- 1:3
write_json(list(
  versions = c(list(R = R.version.string), sapply(c("mice", "mitml", "sandwich", "MASS", "nnet"),
               function(name) format(packageVersion(name)), simplify = FALSE)),
  pool = unname(Map(pooled, formulas, names(formulas))),
  robust = unname(Map(robust, formulas[1:4], names(formulas)[1:4])),
  compare = unname(c(Map(compared, formulas[first], nulls, names(formulas)[first], "D1"),
                     Map(compared, formulas[first], nulls, names(formulas)[first], "D3")))
), "expected.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
