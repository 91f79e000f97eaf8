# Times R mice on the table in a folder: Rscript run.R FOLDER
suppressMessages(library(mice))
setwd(commandArgs(TRUE)[1])
spec <- jsonlite::read_json("spec.json")
table <- read.csv("table.csv", na.strings = "", colClasses = vapply(spec$factors, function(f) "character", ""))
for (name in names(spec$factors)) {
  declared <- spec$factors[[name]]
  table[[name]] <- factor(table[[name]], unlist(declared$levels), ordered = declared$ordered)
}

methods <- c(spec$method, "logreg", "polyreg", "polr")
timed <- function(sweeps) {
  median(replicate(spec$repeats, system.time(
    fit <<- mice(table, spec$m, defaultMethod = methods, maxit = sweeps, seed = 1, printFlag = FALSE)
  )[["elapsed"]]))
}

invisible(mice(nhanes2, m = 1, maxit = 1, printFlag = FALSE)) # loads what the methods need
setup <- timed(0)
sweeps <- timed(spec$sweeps) - setup
for (i in seq_len(spec$m)) {
  write.csv(head(complete(fit, i), spec$kept_rows), paste0(i - 1, ".csv"), row.names = FALSE)
}
result <- list(version = as.character(packageVersion("mice")), setup = setup, sweeps = sweeps)
jsonlite::write_json(result, "result.json", auto_unbox = TRUE)
