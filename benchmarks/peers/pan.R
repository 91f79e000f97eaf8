# CPU seconds for one sweep of 2l.pan, with random intercepts and its defaults: Rscript pan.R FOLDER
suppressMessages(library(mice))
setwd(commandArgs(TRUE)[1])
table <- read.csv("table.csv", na.strings = "")
predictors <- make.predictorMatrix(table)
predictors[, "id"] <- -2
predictors["id", ] <- 0
methods <- ifelse(colSums(is.na(table)) > 0, "2l.pan", "")

timed <- function(sweeps) {
  spent <- system.time(
    fit <<- mice(table, 1, methods, predictors, maxit = sweeps, seed = 1, printFlag = FALSE)
  )
  spent[["user.self"]] + spent[["sys.self"]]
}

invisible(loadNamespace("pan"))
invisible(timed(0)) # loads what the set-up needs
setup <- timed(0)
sweep <- timed(1) - setup
write.csv(complete(fit), "completed.csv", row.names = FALSE)
result <- list(version = as.character(packageVersion("mice")), sweep = sweep)
jsonlite::write_json(result, "result.json", auto_unbox = TRUE)
