# Writes the public tables and expected.json. Run it in this folder: Rscript expected.R
#
# lung, heart: package survival (LGPL). sleepstudy, Pastes, Penicillin: lme4 (GPL), after Belenky et al. 2003
# and Davies and Goldsmith 1972. api: survey (GPL), from the California Department of Education.
suppressMessages({library(survival); library(lme4); library(survey)})
data(api)
keep <- function(name, table) { write.csv(table, paste0(name, ".csv"), row.names = FALSE, na = ""); table }
lung <- keep("lung", na.omit(survival::lung[c("inst", "time", "status", "age", "sex", "ph.ecog")]))
heart <- keep("heart", transform(survival::heart[c("start", "stop", "event", "age", "surgery", "transplant", "id")],
                                 transplant = as.integer(transplant) - 1L))
sleep <- keep("sleep", transform(sleepstudy, Subject = as.integer(as.character(Subject))))
pastes <- keep("pastes", Pastes[c("strength", "batch", "cask")])
plates <- keep("plates", Penicillin)
columns <- c("api00", "ell", "meals", "stype", "awards", "enroll", "pw", "dnum")
schools <- keep("schools", apistrat[columns])
districts <- keep("districts", apiclus1[columns])

cases <- list()
add <- function(table, formula, estimate, error, ..., design = NULL) {
  cases[[length(cases) + 1]] <<- list(table = table, formula = formula, options = list(...), survey = design,
                                      estimate = I(unname(estimate)), std_error = I(unname(error)))
}
model <- function(table, formula, fit, ...) add(table, formula, coef(fit), sqrt(diag(vcov(fit))), ...)

cox <- function(table, formula, ...) {
  options <- list(...)
  data <- get(table)
  data$cluster <- if (is.null(options$groups)) seq_len(nrow(data)) else data[[options$groups]]
  if (!is.null(options$where)) data <- subset(data, eval(parse(text = options$where)))
  fit <- coxph(as.formula(formula), data, cluster = cluster, control = coxph.control(eps = 1e-11))
  if (!isTRUE(options$robust) && is.null(options$groups)) fit$var <- fit$naive.var
  model(table, formula, fit, family = "cox", ...)
}
cox("lung", "Surv(time, status) ~ age + sex + ph.ecog")
cox("lung", "Surv(time, status) ~ age + sex + ph.ecog", robust = TRUE)
cox("lung", "Surv(time, status == 2) ~ age + ph.ecog + strata(sex)", groups = "inst")
cox("lung", "Surv(time, status) ~ sex + offset(age / 50)", where = "age >= 55")
cox("heart", "Surv(start, stop, event) ~ age + surgery + transplant")
cox("heart", "Surv(start, stop, event) ~ age * transplant + strata(surgery)", groups = "id")

mixed <- function(table, formula) {
  tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-11))
  fit <- lmer(as.formula(formula), get(table), control = tight)
  parts <- as.data.frame(VarCorr(fit))
  if (grepl("/", formula)) parts <- parts[c(2, 1, 3), ]
  add(table, formula, c(fixef(fit), parts$vcov), sqrt(diag(as.matrix(vcov(fit)))), family = "gaussian")
}
mixed("sleep", "Reaction ~ Days + (1 | Subject)")
mixed("sleep", "Reaction ~ Days + (1 + Days | Subject)")
mixed("sleep", "Reaction ~ Days + (Days || Subject)")
mixed("pastes", "strength ~ 1 + (1 | batch / cask)")
mixed("plates", "diameter ~ 1 + (1 | plate) + (1 | sample)")
mixed("lung", "log(time) ~ age + sex + (1 | inst)")

model("schools", "enroll ~ ell + offset(log(api00))", glm(enroll ~ ell + offset(log(api00)), poisson, schools),
      family = "poisson")

designs <- list(
  list(table = "schools", roles = list(weights = "pw", strata = "stype")),
  list(table = "districts", roles = list(weights = "pw", units = "dnum")),
  list(table = "schools", roles = list(weights = "pw", strata = "stype", units = "dnum"))
)
summaries <- list()
for (each in designs) {
  role <- function(name) if (is.null(each$roles[[name]])) NULL else reformulate(each$roles[[name]])
  design <- svydesign(if (is.null(role("units"))) ~1 else role("units"), strata = role("strata"),
                      weights = role("weights"), data = get(each$table), nest = TRUE)
  fitted <- function(formula, fit, ...) model(each$table, formula, fit, ..., design = each$roles)
  tight <- glm.control(1e-13)
  fitted("api00 ~ ell + meals", svyglm(api00 ~ ell + meals, design), family = "gaussian")
  fitted("api00 ~ ell", svyglm(api00 ~ ell, subset(design, meals > 60)), where = "meals > 60")
  fitted("awards ~ meals", svyglm(awards ~ meals, design, family = quasibinomial, control = tight), family = "binomial")
  fitted("enroll ~ ell + offset(log(api00))",
         svyglm(enroll ~ ell + offset(log(api00)), design, family = quasipoisson, control = tight), family = "poisson")
  fitted("Surv(enroll, meals > 30) ~ ell + api00", svycoxph(Surv(enroll, meals > 30) ~ ell + api00, design), family = "cox")
  fitted("C(stype, levels=['E', 'H', 'M']) ~ I(meals / 10)",
         svyolr(ordered(stype) ~ I(meals / 10), design, control = list(reltol = 1e-15, maxit = 1000)), family = "ordinal")
  means <- svyby(~api00, ~awards, design, svymean)
  shares <- svymean(~awards, subset(design, meals > 60))
  summaries[[length(summaries) + 1]] <- list(
    table = each$table, survey = each$roles, df = degf(design),
    means = list(estimate = unname(coef(means)), std_error = unname(SE(means))),
    shares = list(estimate = unname(coef(shares)), std_error = unname(SE(shares))),
    sd = sqrt(as.numeric(svyvar(~api00, design))),
    quantiles = unname(coef(svyquantile(~api00, design, c(0.1, 0.45, 0.8), ci = FALSE)))
  )
}
versions <- sapply(c("survival", "lme4", "survey"), function(name) format(packageVersion(name)), simplify = FALSE)
jsonlite::write_json(list(versions = versions, models = cases, summaries = summaries), "expected.json",
                     auto_unbox = TRUE, digits = 10, null = "null")
