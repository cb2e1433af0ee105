package test
const roleVariable = "SHOAL_TEST_ROLE"
func playRole(string) int { return 0 }
